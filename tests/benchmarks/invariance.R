# Fits the steps of invariance to bfi by gender in lavaan, with their difference tests.
# Rscript invariance.R FILE SYNTAX... prints a line for each: CPU seconds so far, and the two tests.
# These are lavaan's quickest settings: no errors, no checks, and equalities taken as simple.
suppressMessages(library(lavaan))
arguments <- commandArgs(TRUE)
rows <- read.csv(arguments[1])
began <- proc.time()
above <- NULL
for (syntax in arguments[-1]) {
  text <- readLines(syntax)
  fit <- suppressWarnings(cfa(
    text, rows, ordered = names(rows)[1:25], group = "gender", missing = "pairwise",
    parameterization = if (any(grepl("~*~", text, fixed = TRUE))) "delta" else "theta",
    se = "none", ceq.simple = TRUE, check.start = FALSE, check.post = FALSE,
    check.gradient = FALSE, check.vcov = FALSE))
  difference <- if (is.null(above)) NaN else lavTestLRT(above, fit)[2, "Chisq diff"]
  cat(sum((proc.time() - began)[1:2]), lavInspect(fit, "test")$scaled.shifted$stat, difference, "\n")
  flush(stdout())
  above <- fit
}
