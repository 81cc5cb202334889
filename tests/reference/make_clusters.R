# Writes clusters.json: lavaan's cluster-robust fits that the tests repeat. Run from the project's root:
#   Rscript tests/reference/make_clusters.R
suppressMessages(library(lavaan))
rows <- HolzingerSwineford1939
tests <- paste0("x", 1:9)
text <- "visual =~ x1 + x2 + x3\n verbal =~ x4 + x5 + x6\n speed =~ x7 + x8 + x9"

# Classes with effects of their own, gaps and weights, by rules that Python can follow too.
# No class has pupils of both schools.
i <- seq_len(301)
rows$class <- ifelse(i <= 156, i %% 23, 23 + floor(sqrt(4 * pmax(i - 156, 0))))
rows[tests] <- rows[tests] + outer(rows$class, 1:9, function(c, j) sin(c^2 * ceiling(j / 3)) + 0.5 * cos(c^2 * j + j))
rows$w <- 0.25 + (i %% 7)^2 / 8
rows$age <- rows$ageyr + rows$agemo / 12
gappy <- rows
gappy[tests][outer(i, 1:9, function(i, j) (i * (j + 1) + j^2) %% 11 == 0)] <- NA

record <- function(fit) {
  table <- parameterEstimates(fit)
  list(measures = as.list(unclass(fitMeasures(fit, c("chisq", "chisq.scaled", "cfi.scaled")))),
       table = table[intersect(c("lhs", "op", "rhs", "group", "est", "se"), names(table))])
}
mlr <- function(rows, model = text, ...) sem(model, rows, estimator = "MLR", cluster = "class", ...)
equal <- c("loadings", "intercepts")
scalar <- mlr(rows, group = "school", group.equal = equal)
jsonlite::write_json(list(
  plain = record(mlr(rows)),
  gappy = record(mlr(gappy, missing = "ml")),
  weighted = record(mlr(rows, sampling.weights = "w")),
  covariate = record(mlr(rows, paste(text, "\n visual + verbal + speed ~ age"))),
  scalar = record(scalar),
  weighted_gappy_scalar = record(mlr(gappy, group = "school", group.equal = equal, missing = "ml", sampling.weights = "w")),
  difference = lavTestLRT(mlr(rows, group = "school"), scalar)[2, "Chisq diff"],
  steps = lavTestLRT(mlr(rows, group = "school"), mlr(rows, group = "school", group.equal = "loadings"), scalar)[2:3, "Chisq diff"]
), "tests/reference/clusters.json", digits = 6, auto_unbox = TRUE, dataframe = "columns")
