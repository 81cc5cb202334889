# Writes ordinal.json: lavaan's WLSMV on parts of bfi. From the project's root:
#   Rscript tests/reference/make_ordinal.R
suppressMessages(library(lavaan))
bfi <- read.csv("fa_pymc/data/tables/bfi.csv")[, 1:25]
two <- "A =~ A2 + A1 + A3 + A4 + A5\nC =~ C1 + C2 + C3 + C4 + C5"
ten <- names(bfi)[1:10]
measures <- c("chisq", "chisq.scaled", "df", "npar", "rmsea.scaled", "cfi.scaled", "tli.scaled", "srmr")

# Without bad.marker.crit = 0, lavaan may set a factor's scale by another item than its first.
wlsmv <- function(text, rows, ordinal) {
  suppressWarnings(cfa(text, rows, ordered = ordinal, missing = "pairwise", bad.marker.crit = 0))
}

# An answer above its entry of `cut` becomes 1, and any other 0.
case <- function(text, n = 2800, ordinal = ten, cut = NULL, scores = TRUE) {
  rows <- bfi[1:n, ten]
  if (!is.null(cut)) rows[] <- Map(function(x, above) 1 * (x > above), rows, cut)
  fit <- wlsmv(text, rows, ordinal)
  list(text = text, n = n, ordinal = I(ordinal), cut = as.numeric(cut),
       table = parameterEstimates(fit, standardized = TRUE)[c("lhs", "op", "rhs", "est", "se", "std.all")],
       indices = as.list(fitMeasures(fit, measures)),
       modifications = head(modindices(fit, sort. = TRUE), 5)[c("lhs", "op", "rhs", "mi", "epc")],
       scores = if (scores) unname(unclass(lavPredict(fit, method = "EBM"))[1:5, ]))
}

cases <- list(
  likert = case(two, 2800, scores = FALSE),
  mixed = case(two, 400, c("A1", "A2", "A3", "C1", "C2")),
  empty_cells = case(two, 150, cut = c(2, 2, 5, 5, 5, 2, 5, 5, 3, 3)),
  constrained = case("A =~ A2 + a*A3 + a*A5 + A4\nC =~ C1 + C2 + C3 + C4 + C5\nC4 ~~ C5", 800, scores = FALSE, ten[-1])
)

exploratory <- suppressWarnings(efa(bfi[ten], 2, ordered = TRUE, missing = "pairwise", output = "lavaan",
                                    rotation = "oblimin", rotation.se = "delta"))
wider <- wlsmv(paste(two, "\nC4 ~~ C5\nA1 ~~ A2"), bfi[ten], ten)

jsonlite::write_json(list(
  cases = cases,
  exploratory = list(table = standardizedSolution(exploratory)[c("lhs", "op", "rhs", "est.std", "se")],
                     indices = as.list(fitMeasures(exploratory, measures))),
  difference = lavTestLRT(wider, wlsmv(two, bfi[ten], ten))[2, "Chisq diff"]
), "tests/reference/ordinal.json", digits = 6, auto_unbox = TRUE, dataframe = "columns")
