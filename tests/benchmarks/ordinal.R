# Times lavaan's WLSMV on a file of items, and prints JSON: Rscript ordinal.R FILE MODEL
# MODEL is a text, or a number of factors.
suppressMessages(library(lavaan))
arguments <- commandArgs(TRUE)
rows <- read.csv(arguments[1])
k <- suppressWarnings(as.integer(arguments[2]))
# These are lavaan's quickest settings: no marker, no checks, and one start for the rotation. The
# fit to a few items comes first, so that loading is not timed.
call <- function(rows, model, k) {
  shared <- list(
    data = rows, ordered = TRUE, missing = if (anyNA(rows)) "pairwise" else "listwise",
    check.start = FALSE, check.post = FALSE, check.gradient = FALSE, check.vcov = FALSE)
  suppressWarnings(
    if (is.na(k)) do.call("cfa", c(shared, model = model, std.lv = TRUE))
    else do.call("efa", c(shared, list(
      nfactors = k, rotation = list("oblimin", rstarts = 0), output = "lavaan"))))
}
invisible(call(rows[1:300, 1:5], paste("f =~", paste(names(rows)[1:5], collapse = "+")), NA))
seconds <- system.time(fit <- call(rows, arguments[2], k))[["elapsed"]]
cat(jsonlite::toJSON(list(seconds = seconds, chi_square = fitMeasures(fit, "chisq.scaled")[[1]],
                          uniquenesses = diag(lavInspect(fit, "est")$theta)), auto_unbox = TRUE, digits = 12))
