# Fits each job of a JSON file with lavaan, and prints JSON: Rscript confirmatory.R JOBS.json
suppressMessages(library(lavaan))
answer <- function(job) {
  rows <- read.csv(job$file)
  call <- function() suppressWarnings(suppressMessages(cfa(
    job$text, rows, std.lv = job$unit_variance, group = job$group, se = job$se, test = job$test,
    group.equal = if (length(job$equal)) unlist(job$equal) else "",
    # Switching markers would change what a label shared between factors means.
    bad.marker.crit = if (grepl("a*", job$text, fixed = TRUE)) 0 else lavOptions()$bad.marker.crit,
    control = list(iter.max = job$iterations),
    missing = if (anyNA(rows)) "ml" else "listwise")))
  seconds <- Inf
  for (i in seq_len(job$repeats)) {
    began <- Sys.time()
    fit <- tryCatch(call(), error = function(error) NULL)
    seconds <- min(seconds, as.numeric(Sys.time() - began, units = "secs"))
    if (seconds > 5) break
  }
  if (is.null(fit) || !lavInspect(fit, "converged")) return(list(seconds = seconds, proper = FALSE))
  list(seconds = seconds, proper = suppressWarnings(lavInspect(fit, "post.check")),
       log_likelihood = as.numeric(logLik(fit)))
}
cat(jsonlite::toJSON(lapply(jsonlite::read_json(commandArgs(TRUE)[1]), answer), auto_unbox = TRUE, digits = 12))
