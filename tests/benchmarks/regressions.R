# lavaan's sem() for the models in a folder: Rscript regressions.R FOLDER REPEATS
arguments <- commandArgs(trailingOnly = TRUE)
texts <- jsonlite::read_json(file.path(arguments[1], "models.json"))

judge <- function(number) {
  rows <- read.csv(file.path(arguments[1], paste0(number, ".csv")))
  seconds <- Inf
  for (attempt in seq_len(as.integer(arguments[2]))) {
    began <- Sys.time()
    fit <- lavaan::sem(texts[[number]], rows, bad.marker.crit = 0)
    seconds <- min(seconds, as.numeric(Sys.time() - began, units = "secs"))
  }
  if (!lavaan::lavInspect(fit, "converged")) return(list(proper = FALSE))
  list(
    proper = lavaan::lavInspect(fit, "post.check"),
    log_likelihood = as.numeric(lavaan::logLik(fit)),
    df = lavaan::lavInspect(fit, "test")$standard$df,
    seconds = seconds
  )
}

results <- lapply(seq_along(texts), function(number) {
  tryCatch(suppressWarnings(judge(number)), error = function(error) list(proper = FALSE))
})
cat(jsonlite::toJSON(results, auto_unbox = TRUE, digits = 12))
