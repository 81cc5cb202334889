# Times an R peer on a file of rows, and prints JSON: Rscript peers.R JOB FILE K [OPTION]
arguments <- commandArgs(TRUE)
rows <- as.matrix(read.csv(arguments[2], header = FALSE, na.strings = "nan"))
k <- as.integer(arguments[3])
timed <- function(call, repeats) min(replicate(repeats, { began <- Sys.time(); call(); as.numeric(Sys.time() - began, units = "secs") }))
set.seed(1)
result <- switch(arguments[1],
  factanal = {
    call <- function() factanal(rows, k, control = list(nstart = as.integer(arguments[4])))
    list(seconds = timed(call, 20), discrepancy = call()$criteria[[1]])
  },
  lavaan = {
    # Only the estimates, as on our side, with one start for the rotation.
    call <- function() lavaan::efa(
      as.data.frame(rows), nfactors = k, missing = "ml", output = "lavaan", rotation = "varimax",
      rotation_args = list(rstarts = 0), se = "none", test = "none", baseline = FALSE)
    list(seconds = timed(call, 3), log_likelihood = as.numeric(lavaan::logLik(call())))
  },
  errors = {
    fit <- lavaan::efa(as.data.frame(rows), nfactors = k, rotation = "oblimin", output = "lavaan", rotation.se = arguments[4])
    lapply(c(loadings = "est", se = "se"), function(what) matrix(lavaan::lavInspect(fit, what)$lambda, ncol = k))
  })
cat(jsonlite::toJSON(result, auto_unbox = TRUE, digits = 12))
