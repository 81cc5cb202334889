# lavaan's answers for confirmatory models. From the project's root:
#   Rscript tests/reference/make_confirmatory.R
library(lavaan)
tests <- read.csv("fa_pymc/data/tables/holzinger_swineford.csv")
bfi <- read.csv("fa_pymc/data/tables/bfi.csv")[, 1:25]
gaps <- tests
for (j in 1:9) gaps[(seq_len(301) + j * j) %% (10 + j) == 0, paste0("x", j)] <- NA
tables <- list(tests = tests, gaps = gaps, bfi = bfi, bfi_complete = na.omit(bfi))

three <- "visual =~ x1 + x2 + x3\nverbal =~ x4 + x5 + x6\nspeed =~ x7 + x8 + x9\n"
five <- paste(sapply(c("A", "C", "E", "N", "O"), function(f) {
  paste(f, "=~", paste0(f, 1:5, collapse = " + "))
}), collapse = "\n")
scalar <- c("loadings", "intercepts")
case <- function(text, data = "tests", ...) list(text = text, data = data, ...)
by_school <- function(text, ...) case(text, group = "school", ...)
cases <- list(
  three = case(three),
  unit_variance = case(three, unit_variance = TRUE),
  residual_covariances = case(paste(three, "x7 ~~ x8\nx1 + x2 ~~ x7\nx3 ~~ 0.1*x5")),
  equalities = case("visual =~ x1 + a*x2 + a*x3\nverbal =~ b*x4 + b*x5 + x6\nspeed =~ x7 + a*x8 + 1.5*x9
                     x4 ~~ v*x4; x6 ~~ v*x6"),
  freed_marker = case("visual =~ NA*x1 + x2 + x3\nvisual ~~ 2*visual\nverbal =~ NA*x4 + 1*x5 + x6
                       visual ~~ 0.3*verbal"),
  second_order = case(paste(three, "g =~ visual + verbal + speed")),
  second_order_unit = case(paste(three, "g =~ visual + verbal + speed"), unit_variance = TRUE),
  bifactor = case("g =~ x1 + x2 + x3 + x4 + x5 + x6 + x7 + x8 + x9\nverbal =~ x4 + x5 + x6
                   speed =~ x7 + x8 + x9\ng ~~ 0*verbal + 0*speed\nverbal ~~ 0*speed"),
  single_indicator = case("verbal =~ x4 + x5 + x6\none =~ x1\nx9 ~~ x4"),
  intercepts = case("verbal =~ x4 + x5 + x6\nvisual =~ x1 + x2 + x3\nx4 ~ 0*1\nverbal ~ 1
                     x1 + x2 ~ m*1"),
  missing = case(paste(three, "x7 ~~ x8"), "gaps"),
  configural = by_school(three),
  metric = by_school(three, equal = "loadings"),
  scalar = by_school(three, equal = scalar),
  strict = by_school(three, equal = c(scalar, "residuals")),
  scalar_unit = by_school(three, equal = scalar, unit_variance = TRUE),
  partial = by_school(three, equal = scalar, partial = c("visual =~ x2", "x3 ~ 1", "x7 ~ 1")),
  partial_by_labels = by_school(paste(three, "x3 ~ c(a, b)*1\nx7 ~ c(NA, NA)*1"), equal = scalar),
  by_group = by_school("visual =~ x1 + c(0.5, NA)*x2 + a*x3\nverbal =~ x4 + c(b, b)*x5 + c(d, e)*x6
                        x1 ~~ c(0, NA)*x4"),
  structural = by_school(three, equal = c(scalar, "lv.variances", "lv.covariances", "means")),
  equal_covariances = by_school(three, equal = "lv.covariances"),
  missing_in_groups = by_school(three, data = "gaps", equal = scalar),
  bfi_complete = case(five, "bfi_complete"),
  bfi = case(five, "bfi")
)

answer <- function(one) {
  data <- tables[[one$data]]
  fit <- cfa(one$text, data, std.lv = isTRUE(one$unit_variance), group = one$group,
             group.equal = c("", one$equal)[if (is.null(one$equal)) 1 else -1],
             group.partial = c("", one$partial)[if (is.null(one$partial)) 1 else -1],
             bad.marker.crit = 0,  # or lavaan may scale by another indicator than the first
             missing = if (anyNA(data)) "ml" else "listwise")
  with_group <- function(table, columns) {
    if (is.null(table$group)) table$group <- 1
    as.list(as.data.frame(table)[c("lhs", "op", "rhs", "group", columns)])
  }
  measures <- c("logl", "chisq", "df", "npar", "cfi", "tli", "rmsea", "rmsea.ci.lower",
                "rmsea.ci.upper", "srmr", "aic", "bic")
  c(one, list(
    fit = as.list(fitMeasures(fit, measures)),
    estimates = with_group(parameterEstimates(fit, standardized = TRUE), c("est", "se", "std.all")),
    modifications = with_group(modindices(fit, sort. = TRUE, maximum.number = 8), c("mi", "epc")),
    scores = if (is.null(one$group)) unname(head(lavPredict(fit), 3))
  ))
}
jsonlite::write_json(lapply(cases, answer), "tests/reference/confirmatory.json",
                     auto_unbox = TRUE, digits = I(10), null = "null")
