# lavaan's answers for models with linear equalities. From the project's root:
#   Rscript tests/reference/make_equalities.R
library(lavaan)
tests <- read.csv("fa_pymc/data/tables/holzinger_swineford.csv")
items <- as.data.frame(lapply(tests[paste0("x", 1:6)], function(x) findInterval(x, c(2.5, 4.5))))

verbal <- "g =~ x4 + x5 + x6\n"
two <- paste0("f =~ x1 + x2 + x3\n", verbal)
labelled <- paste0("f =~ NA*x1 + a*x1 + b*x2 + c*x3\n", verbal)
variances <- paste0(two, "x1 ~~ u*x1\nx2 ~~ v*x2\nx3 ~~ w*x3\n")
paths <- paste0(two, "g ~ a*f + b*x7 + c*x9\n")
case <- function(text, ...) list(text = text, ...)
cases <- list(
  sum = case(paste(labelled, "a == b + c"), unit_variance = TRUE),
  average = case("f =~ x1 + a*x2 + b*x3 + c*x9\nb == (a + c)/2"),
  marker = case("f =~ x1 + a*x2 + b*x3 + c*x9\na + b + c == 2.5"),
  two_sums = case(paste(labelled, "x2 ~ d*g\na + b + c == 3\na + 2*b + 3*c + d == 5.5")),
  coded = case(paste(labelled, "g ~ d*f + e*x7 + h*x9\na + b + c == 3\nd == e + 2*h")),
  paths = case(paste(paths, "a + b + c == 0")),
  defined = case(paste(paths, "d := a - b\ne := d - 2*c\ne == 0.1")),
  intercepts = case(paste(two, "x1 ~ i*1\nx2 ~ j*1\nx3 ~ k*1\ni + k == j + 1")),
  variances = case(paste(variances, "u + w == v")),
  total_variance = case(paste(variances, "u + v == 1.5")),
  covariances = case(paste(two, "h =~ x7 + x8 + x9\nf ~~ a*g + b*h\ng ~~ c*h\na == b + c")),
  groups = case("f =~ x1 + c(a1, a2)*x2 + c(b1, b2)*x3\ng =~ x4 + x5 + x6\na1 - a2 == b1 - b2",
                group = "school"),
  ordinal = case(paste(labelled, "a + 0.5 == b + c"), unit_variance = TRUE, ordinal = TRUE),
  constant_slope = case("i =~ 1*x7 + 1*x8 + 1*x9\ns =~ 0*x7 + 1*x8 + 1*x9\nx7 + x8 + x9 ~ 0*1
                         i + s ~ 1\ns ~~ 0*s + 0*i"),
  no_disturbance = case(paste(two, "h =~ x7 + x8 + x9\ntop =~ f + g + h\nf ~~ 0*f"))
)

answer <- function(one) {
  is_ordinal <- isTRUE(one$ordinal)
  fit <- sem(one$text, if (is_ordinal) items else tests, std.lv = isTRUE(one$unit_variance),
             group = one$group, ordered = is_ordinal)
  table <- parTable(fit)
  table <- table[table$free > 0 & table$op != "|", c("lhs", "op", "rhs", "group", "est", "se")]
  c(one, as.list(fitMeasures(fit, c("chisq", "df"))), list(table = table))
}
jsonlite::write_json(lapply(cases, answer), "tests/reference/equalities.json",
                     auto_unbox = TRUE, digits = 6, dataframe = "columns")
