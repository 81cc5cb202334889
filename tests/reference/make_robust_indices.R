# Writes robust_indices.json: lavaan's robust RMSEA, its interval, CFI and TLI. From the project's root:
#   Rscript tests/reference/make_robust_indices.R
suppressMessages(library(lavaan))
measures <- c("rmsea.robust", "rmsea.ci.lower.robust", "rmsea.ci.upper.robust", "cfi.robust", "tli.robust")
record <- function(...) unname(unclass(fitMeasures(suppressWarnings(sem(...)), measures)))
with_design <- function(rows) transform(rows, w = 0.25 + (seq_len(nrow(rows)) %% 7)^2 / 8, class = seq_len(nrow(rows)) %/% 4)

tests <- paste0("x", 1:9)
three <- "visual =~ x1 + x2 + x3\n verbal =~ x4 + x5 + x6\n speed =~ x7 + x8 + x9"
skewed <- with_design(HolzingerSwineford1939)
skewed[tests] <- exp(skewed[tests] / 2)
gappy <- skewed
gappy[tests][outer(seq_len(301), 1:9, function(i, j) (i * (j + 1) + j^2) %% 11 == 0)] <- NA
continuous <- function(rows, ...) {
  mlr <- function(text = three, ...) record(text, rows, estimator = "MLR", ...)
  list(plain = mlr(...), weights = mlr(meanstructure = TRUE, sampling.weights = "w", ...), clusters = mlr(cluster = "class", ...),
       scalar = mlr(group = "school", group.equal = c("loadings", "intercepts"), ...),
       covariate = mlr(paste(three, "\n visual + verbal + speed ~ ageyr"), ...))
}

items <- c("A2", "A3", "A5", "C1", "C2", "C3")
one <- "F =~ A2 + A3 + A5 + C1 + C2 + C3"
answers <- with_design(read.csv("fa_pymc/data/tables/bfi.csv")[1:700, ])
answers[items] <- lapply(answers[items], pmax, 3)
wlsmv <- function(...) record(one, answers, ordered = items, missing = "pairwise", ...)

jsonlite::write_json(list(
  complete = continuous(skewed),
  missing = continuous(gappy, missing = "ml"),
  ordinal = list(plain = wlsmv(), weights = wlsmv(sampling.weights = "w"), configural = wlsmv(group = "gender"),
                 scalar = wlsmv(group = "gender", group.equal = c("thresholds", "loadings", "intercepts")))
), "tests/reference/robust_indices.json", digits = 6)
