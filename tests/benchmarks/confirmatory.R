# Fits each job of a JSON file with lavaan, and prints JSON: Rscript confirmatory.R JOBS.json
suppressMessages(library(lavaan))
answer <- function(job) {
  rows <- read.csv(job$file)
  is_complete <- !anyNA(rows)
  # Only the indices that we give, since all of them would take longer.
  indices <- c("chisq", "df", "pvalue", "cfi", "tli", "rmsea", "rmsea.ci.lower", "rmsea.ci.upper", "srmr", "aic", "bic")
  if (job$estimator == "MLR") indices <- c(indices, "chisq.scaled", if (is_complete) c("cfi.robust", "tli.robust", "rmsea.robust"))
  options <- list(
    model = job$text, data = rows, std.lv = job$unit_variance, group = job$group, estimator = job$estimator,
    group.equal = if (length(job$equal)) unlist(job$equal) else "",
    missing = if (is_complete) "listwise" else "ml")
  # Switching markers would change what a label shared between factors means.
  if (job$shares_labels) options$bad.marker.crit <- 0
  # With its default of 10,000 iterations, a fit that does not converge can take a minute.
  if (job$task == "optimum") options <- c(options, list(se = "none", test = "none", control = list(iter.max = 300)))
  if (job$task == "bootstrap") options <- c(options, list(se = "bootstrap", bootstrap = job$replicates))
  call <- function() suppressWarnings(suppressMessages({
    fit <- do.call("cfa", options)
    if (job$task == "report") {
      parameterEstimates(fit, standardized = "std.all")
      fitMeasures(fit, indices, fm_args = list(robust = is_complete))  # robust ones take far longer with missing values
    }
    fit
  }))
  seconds <- Inf
  for (i in seq_len(job$repeats)) {
    taken <- system.time(fit <- tryCatch(call(), error = function(error) NULL), gcFirst = FALSE)
    seconds <- min(seconds, sum(taken[1:2]))
    if (seconds > 2) break
  }
  if (is.null(fit) || !lavInspect(fit, "converged")) return(list(seconds = seconds, proper = FALSE))
  list(seconds = seconds, proper = suppressWarnings(lavInspect(fit, "post.check")),
       log_likelihood = as.numeric(logLik(fit)), n_parameters = attr(logLik(fit), "df"))
}
cat(jsonlite::toJSON(lapply(jsonlite::read_json(commandArgs(TRUE)[1]), answer), auto_unbox = TRUE, digits = 12))
