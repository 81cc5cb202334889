# Writes ordinal_groups.json: lavaan's WLSMV in groups, and with means and scales, on parts of bfi.
# From the project's root:
#   Rscript tests/reference/make_ordinal_groups.R
suppressMessages(library(lavaan))
items <- c("A2", "A3", "A5", "C1", "C2", "C3")
rows <- read.csv("fa_pymc/data/tables/bfi.csv")[1:700, c(items, "gender")]
rows[items] <- lapply(rows[items], pmax, 3)
rows$C3 <- 1 * (rows$C3 > 4)
two <- "A =~ A2 + A3 + A5\nC =~ C1 + C2 + C3"
measures <- c("chisq", "chisq.scaled", "df", "npar", "rmsea.scaled", "cfi.scaled", "tli.scaled", "srmr")
fits <- list()

case <- function(name, equal = character(), text = two, ordinal = items, group = "gender",
                 partial = character(), parameterization = "delta", unit_variance = FALSE) {
  fit <- suppressWarnings(cfa(text, rows, ordered = ordinal, group = group, group.equal = equal,
                              group.partial = partial, parameterization = parameterization,
                              std.lv = unit_variance, missing = "pairwise", bad.marker.crit = 0))
  fits[[name]] <<- fit
  terms <- c("lhs", "op", "rhs", if (!is.null(group)) "group")
  found <- list(list(
    model = list(definition = text, ordinal = I(ordinal), group = group, equal = I(equal), partial = I(partial),
                 parameterization = parameterization, unit_variance = unit_variance),
    table = parameterEstimates(fit, standardized = TRUE)[c(terms, "est", "se", "std.all")],
    indices = as.list(fitMeasures(fit, measures)),
    modifications = head(modindices(fit, sort. = TRUE), 5)[c(terms, "mi", "epc")]))
  setNames(found, name)
}

scalar <- c("thresholds", "loadings", "intercepts")
waves <- "A =~ A2 + b*A3\nC =~ C1 + b*C2\nA2 + C1 | s*t1 + t*t2 + u*t3\nA3 + C2 | v*t1 + w*t2 + x*t3\nC ~ NA*1"
cases <- c(
  case("configural"),
  case("thresholds", "thresholds"),
  case("scalar", scalar),
  case("partial", scalar, partial = c("A3|t1", "C2~1"), unit_variance = TRUE),
  case("theta_scalar", scalar, parameterization = "theta"),
  case("strict", c(scalar, "residuals"), parameterization = "theta"),
  case("mixed", scalar, ordinal = items[-c(2, 4)]),
  case("waves", text = paste(waves, "\nC1 ~*~ NA*C1\nC2 ~*~ NA*C2"), ordinal = items[-c(3, 6)], group = NULL),
  case("theta_waves", text = paste(waves, "\nC1 ~~ NA*C1\nC2 ~~ NA*C2"), ordinal = items[-c(3, 6)], group = NULL,
       parameterization = "theta")
)
difference <- function(narrow, wide) {
  list(narrow = narrow, wide = wide, statistic = lavTestLRT(fits[[wide]], fits[[narrow]])[2, "Chisq diff"])
}
first <- match(1:2, rows$gender)
scores <- suppressWarnings(lavPredict(fits$scalar, method = "EBM"))

jsonlite::write_json(list(
  cases = cases,
  differences = list(difference("thresholds", "configural"), difference("scalar", "thresholds"),
                     difference("strict", "theta_scalar")),
  scores = list(rows = first - 1, values = unname(rbind(scores[["1"]][1, ], scores[["2"]][1, ])))
), "tests/reference/ordinal_groups.json", digits = 5, auto_unbox = TRUE, dataframe = "columns", null = "null")
