# Writes robust.json: lavaan's MLR for the fits that the tests repeat. Run from the project's root:
#   Rscript tests/reference/make_robust.R
suppressMessages(library(lavaan))
hs <- HolzingerSwineford1939
tests <- paste0("x", 1:9)
text <- "visual =~ x1 + x2 + x3\n verbal =~ x4 + x5 + x6\n speed =~ x7 + x8 + x9"

# Skewed scores, gaps and weights by rules that Python can follow too.
skewed <- hs
skewed[tests] <- exp(hs[tests] / 2)
skewed$w <- 0.25 + (seq_len(301) %% 7)^2 / 8
gappy <- skewed
gappy[tests][outer(seq_len(301), 1:9, function(i, j) (i * (j + 1) + j^2) %% 11 == 0)] <- NA

measures <- c("chisq", "chisq.scaled", "chisq.scaling.factor", "pvalue.scaled", "cfi.scaled", "tli.scaled",
              "rmsea.scaled", "rmsea.ci.lower.scaled", "rmsea.ci.upper.scaled", "logl")
record <- function(fit) {
  table <- parameterEstimates(fit)
  list(measures = as.list(unclass(fitMeasures(fit, measures))),
       table = table[intersect(c("lhs", "op", "rhs", "group", "est", "se"), names(table))])
}
mlr <- function(rows, ...) cfa(text, rows, estimator = "MLR", ...)
configural <- mlr(skewed, group = "school")
scalar <- mlr(skewed, group = "school", group.equal = c("loadings", "intercepts"))
exploratory <- function(rows, ...) {
  efa(rows, ov.names = tests, nfactors = 3, estimator = "MLR", output = "lavaan", rotation.se = "delta",
      rotation = list("oblimin", gpa.tol = 1e-7, max.iter = 2000), ...)
}
set.seed(1)
jsonlite::write_json(list(
  plain = record(mlr(hs)),
  skewed = record(mlr(skewed)),
  gappy = record(mlr(gappy, missing = "ml")),
  weighted = record(mlr(skewed, meanstructure = TRUE, sampling.weights = "w")),
  weighted_gappy = record(mlr(gappy, missing = "ml", sampling.weights = "w")),
  scalar = record(scalar),
  weighted_scalar = record(mlr(skewed, group = "school", group.equal = c("loadings", "intercepts"), sampling.weights = "w")),
  gappy_scalar = record(mlr(gappy, group = "school", group.equal = c("loadings", "intercepts"), missing = "ml")),
  oblimin = record(exploratory(skewed)),
  difference = lavTestLRT(configural, scalar)[2, "Chisq diff"]
), "tests/reference/robust.json", digits = 7, auto_unbox = TRUE, dataframe = "columns")
