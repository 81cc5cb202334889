# Times lavaan's WLSMV on a file of items, and prints JSON: Rscript ordinal.R FILE MODEL
# MODEL is a text, or a number of factors.
suppressMessages(library(lavaan))
arguments <- commandArgs(TRUE)
rows <- read.csv(arguments[1])
k <- suppressWarnings(as.integer(arguments[2]))
call <- function() suppressWarnings(
  if (is.na(k)) cfa(arguments[2], rows, ordered = TRUE, missing = "pairwise")
  else efa(rows, k, ordered = TRUE, missing = "pairwise", rotation = "oblimin", output = "lavaan"))
seconds <- Inf
for (i in 1:2) seconds <- min(seconds, system.time(fit <- call())[["elapsed"]])
cat(jsonlite::toJSON(list(seconds = seconds, chi_square = fitMeasures(fit, "chisq.scaled")[[1]],
                          uniquenesses = diag(lavInspect(fit, "est")$theta)), auto_unbox = TRUE, digits = 12))
