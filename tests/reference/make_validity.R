# Writes validity.json: semTools' and psych's statistics of scales. Run from the project's root:
#   Rscript tests/reference/make_validity.R
suppressMessages({library(lavaan); library(semTools)})
rows <- HolzingerSwineford1939
tests <- paste0("x", 1:9)
text <- "visual =~ x1 + x2 + x3\n verbal =~ x4 + x5 + x6\n speed =~ x7 + x8 + x9"
i <- seq_len(301)
rows$w <- 0.25 + (i %% 7)^2 / 8
gappy <- rows
gappy[tests][outer(i, 1:9, function(i, j) (i * (j + 1) + j^2) %% 11 == 0)] <- NA
answers <- na.omit(psych::bfi[1:600, 1:10])
two <- "A =~ A1 + A2 + A3 + A4 + A5\n C =~ C1 + C2 + C3 + C4 + C5"

ratios <- function(model, ...) {
  sapply(c(htmt = FALSE, htmt2 = TRUE), function(geometric) {
    found <- unclass(htmt(model, ..., htmt2 = geometric))
    found[lower.tri(found)]
  }, simplify = FALSE)
}
items <- function(rows, ...) {
  found <- psych::alpha(rows, ..., warnings = FALSE)
  list(item_total = found$item.stats$raw.r, corrected_item_total = found$item.stats$r.drop,
       alpha_if_deleted = found$alpha.drop$raw_alpha)
}
correlations <- standardizedSolution(cfa(text, rows, estimator = "MLR"))
correlations <- subset(correlations, op == "~~" & lhs != rhs)
bifactor <- cfa(paste("g =~", paste(tests, collapse = " + "), "\n verbal =~ x4 + x5 + x6\n speed =~ x7 + x8 + x9"),
                sample.cov = cor(rows[tests]), sample.nobs = 301, sample.cov.rescale = FALSE, orthogonal = TRUE, std.lv = TRUE)
omega <- psych::omegaFromSem(bifactor, plot = FALSE)
general <- unclass(omega$cfa.loads)[, 1:3]^2
jsonlite::write_json(list(
  plain = c(ratios(text, rows), list(correlation = correlations$est.std, correlation_lower = correlations$ci.lower,
                                     correlation_upper = correlations$ci.upper)),
  gappy = ratios(text, gappy, missing = "fiml"),
  weighted = ratios(text, sample.cov = cov.wt(rows[tests], rows$w)$cov),
  pasteur = ratios(text, subset(rows, school == "Pasteur")),
  ordinal = ratios(two, answers, ordered = names(answers)),
  ordinal_ave = as.numeric(AVE(cfa(two, answers, ordered = TRUE))),
  items = items(answers[1:5], keys = "A1"),
  pasteur_items = items(subset(rows, school == "Pasteur")[tests[4:6]]),
  bifactor = list(omega = omega$omega.tot, omega_hierarchical = omega$omega, ecv = unname(colSums(general) / sum(general)))
), "tests/reference/validity.json", digits = 8, auto_unbox = TRUE)
