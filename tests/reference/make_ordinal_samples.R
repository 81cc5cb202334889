# Writes ordinal_samples.json: lavaan's WLSMV on part of bfi, with covariates, sampling weights and
# clusters. From the project's root:
#   Rscript tests/reference/make_ordinal_samples.R
suppressMessages(library(lavaan))
rows <- read.csv("fa_pymc/data/tables/bfi.csv")[1:600, ]
rows$female <- rows$gender - 1
rows$E4 <- 1 * (rows$E4 > 4)
rows$weight <- 1 + (0:599 %% 7) / 2 + rows$female
rows$school <- (rank(rowSums(rows[c("A2", "A3", "A5")], na.rm = TRUE) + 0:599 %% 11, ties.method = "first") - 1) %/% 10
rows$half <- 0:599 %% 2
measures <- c("chisq", "chisq.scaled", "df", "npar", "rmsea.scaled", "cfi.scaled", "tli.scaled", "srmr")
four <- c("A2", "A3", "A4", "A5")
one <- "A =~ A2 + A3 + A4 + A5"
two <- paste(one, "\nC =~ C1 + C2 + C3")

case <- function(text, ordinal = four, weights = NULL, cluster = NULL, group = NULL, equal = NULL) {
  # lavaan takes weights together with covariates only for complete rows, and with clusters one
  # missing answer would cost it a whole cluster's scores.
  missing <- if (!is.null(cluster) || !is.null(weights) && grepl("age", text)) "listwise" else "pairwise"
  fit <- suppressWarnings(sem(text, rows, ordered = ordinal, missing = missing, bad.marker.crit = 0,
                              sampling.weights = weights, cluster = cluster, group = group,
                              group.equal = if (is.null(equal)) "" else equal))
  table <- parameterEstimates(fit, standardized = TRUE, rsquare = TRUE)
  indices <- fitMeasures(fit, measures)
  if (!is.null(cluster)) {  # for which lavaan's default is the test that is scaled but not shifted
    shifted <- lavTest(fit, test = "scaled.shifted")$scaled.shifted$stat
    indices <- c(indices[c("chisq", "df", "npar", "srmr")], chisq.scaled = shifted)
  }
  is_plain <- is.null(c(weights, cluster, group))
  Filter(Negate(is.null), list(
    text = text, ordinal = I(ordinal), missing = missing,
    weights = weights, cluster = cluster, group = group, equal = equal,
    table = table[intersect(c("lhs", "op", "rhs", "group", "est", "se", "std.all"), names(table))],
    indices = as.list(indices),
    modifications = if (is_plain) head(modindices(fit, sort. = TRUE), 8)[c("lhs", "op", "rhs", "mi", "epc")]))
}

cases <- list(
  weights = case(two, weights = "weight"),
  clusters = case(two, weights = "weight", cluster = "school"),
  mimic = case(paste(two, "\nA + C ~ age + female\nA4 ~ female"), c(four, "C1", "C2", "C3")),
  mixed = case(paste(two, "\nA + C ~ age + female\nC2 ~ age"), weights = "weight"),
  clustered_mimic = case(paste(one, "\nA ~ age + female"), cluster = "school"),
  mediator = case(paste(one, "\nN1 ~ a*age + female\nA ~ b*N1 + female\nE3 ~ A + age\nab := a*b")),
  outcome = case(paste(one, "\nA ~ a*female\nE4 ~ b*A + age\nab := a*b"), c(four, "E4")),
  predictor = case(paste(one, "\nE4 ~ age + female\nA ~ E4 + female"), c(four, "E4")),
  groups = case(paste(one, "\nA ~ age + female"), weights = "weight", group = "half",
                equal = c("thresholds", "loadings", "intercepts"))
)
jsonlite::write_json(cases, "tests/reference/ordinal_samples.json", digits = 6, auto_unbox = TRUE,
                     dataframe = "columns")
