# Writes latent_means.json: lavaan's latent means, and Cohen's d as a defined parameter.
# Run from the repository's root.
suppressMessages(library(lavaan))
tests <- read.csv("fa_pymc/data/tables/holzinger_swineford.csv")
sizes <- table(tests$school)[unique(tests$school)]
text <- sprintf(
  "verbal =~ x4 + x5 + x6; verbal ~ c(0, NA)*1 + c(m1, m2)*1; verbal ~~ c(v1, v2)*verbal
   d := m2 / sqrt((%d * v1 + %d * v2) / %d)", sizes[1], sizes[2], sum(sizes)
)
fit <- cfa(text, tests, group = "school", group.equal = c("loadings", "intercepts"), estimator = "MLR")
rows <- subset(parameterEstimates(fit), label %in% c("m2", "d"))
numbers <- function(name) as.list(rows[rows$label == name, c("est", "se", "z", "pvalue", "ci.lower", "ci.upper")])
three <- cfa("visual =~ x1 + x2 + x3; verbal =~ x4 + x5 + x6; speed =~ x7 + x8 + x9", tests, estimator = "MLR")
ends <- c("rmsea.ci.lower", "rmsea.ci.upper", "rmsea.ci.lower.scaled", "rmsea.ci.upper.scaled")
found <- list(
  mean = numbers("m2"), d = numbers("d"),
  rmsea_95 = unname(unclass(fitMeasures(three, ends, fm.args = list(rmsea.ci.level = 0.95))))
)
jsonlite::write_json(found, "tests/reference/latent_means.json", auto_unbox = TRUE, digits = I(7))
