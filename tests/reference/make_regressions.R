# lavaan's answers for models with regressions. From the project's root:
#   Rscript tests/reference/make_regressions.R
library(lavaan)
tests <- read.csv("fa_pymc/data/tables/holzinger_swineford.csv")
tests$born <- 1939 - tests$ageyr  # a covariate whose mean is far from zero
gaps <- tests
for (j in 1:9) gaps[(seq_len(301) + j * j) %% (10 + j) == 0, paste0("x", j)] <- NA
# Bollen's (1989) data, and simulated growth curves, both as distributed with lavaan.
of_lavaan <- list(democracy = PoliticalDemocracy,
                  growth = round(Demo.growth[1:150, c("t1", "t2", "t3", "t4", "x1", "c2")], 2))
tables <- c(list(tests = tests, gaps = gaps), of_lavaan)

two <- "visual =~ x1 + x2 + x3\nverbal =~ x4 + x5 + x6\n"
three <- paste0(two, "speed =~ x7 + x8 + x9\n")
case <- function(text, data = "tests", ...) list(text = text, data = data, ...)
cases <- list(
  democracy = case("ind60 =~ x1 + x2 + x3\ndem60 =~ y1 + y2 + y3 + y4\ndem65 =~ y5 + y6 + y7 + y8
                    dem60 ~ ind60\ndem65 ~ ind60 + dem60
                    y1 ~~ y5\ny2 ~~ y4 + y6\ny3 ~~ y7\ny4 ~~ y8\ny6 ~~ y8", "democracy"),
  mimic = case(paste(two, "visual + verbal ~ sex + born")),
  direct_effect = case(paste(two, "visual + verbal ~ sex + ageyr\nx3 ~ sex")),
  mediation = case(paste(three, "visual ~ a*verbal\nspeed ~ b*visual + c*verbal
                                 indirect := a*b\ntotal := indirect + c")),
  unit_variance = case(paste(three, "speed ~ visual + verbal + ageyr"), unit_variance = TRUE),
  columns_only = case("x5 ~ a*x4 + sex\nx6 ~ b*x5 + ageyr\nx1 ~ x5\nratio := sqrt(a) / b^2"),
  column_outcomes = case(paste(two, "x7 + x9 ~ visual + verbal")),
  indicator_predicts = case(paste(two, "x9 ~ x1 + verbal")),
  covarying_column = case(paste(two, "visual ~~ ageyr")),
  feedback = case(paste(two, "visual ~ verbal + x9\nverbal ~ visual + ageyr\nvisual ~~ verbal")),
  growth = case("i =~ 1*t1 + 1*t2 + 1*t3 + 1*t4\ns =~ 0*t1 + 1*t2 + 2*t3 + 3*t4
                 t1 + t2 + t3 + t4 ~ 0*1\ni + s ~ 1\ni + s ~ x1\nt2 ~ c2", "growth"),
  orthogonal = case(three, orthogonal = TRUE),
  missing = case(paste(two, "visual + verbal ~ sex + ageyr"), "gaps"),
  groups = case(paste(two, "visual + verbal ~ sex + ageyr"), group = "school"),
  equal_paths = case(paste(two, "verbal ~ visual + ageyr"), group = "school",
                     equal = c("loadings", "intercepts", "regressions"))
)

answer <- function(one) {
  data <- tables[[one$data]]
  fitted <- function(estimator) {
    sem(one$text, data, std.lv = isTRUE(one$unit_variance), group = one$group,
        orthogonal = isTRUE(one$orthogonal), estimator = estimator, bad.marker.crit = 0,
        group.equal = if (is.null(one$equal)) "" else one$equal,
        missing = if (anyNA(data)) "ml" else "listwise")
  }
  fit <- fitted("ML")
  robust <- fitted("MLR")
  with_group <- function(table, columns) {
    if (is.null(table$group)) table$group <- ifelse(table$op == ":=", 0, 1)
    as.list(as.data.frame(table)[c("lhs", "op", "rhs", "group", columns)])
  }
  estimates <- parameterEstimates(fit, standardized = TRUE)
  estimates$robust_se <- parameterEstimates(robust)$se
  measures <- c("logl", "chisq", "df", "npar", "cfi", "tli", "rmsea", "srmr", "aic", "bic")
  scaled <- fitMeasures(robust, c("chisq.scaled", "cfi.scaled"))
  c(one, list(
    fit = as.list(c(fitMeasures(fit, measures), scaled)),
    estimates = with_group(estimates, c("est", "se", "robust_se", "std.all")),
    modifications = with_group(modindices(fit, sort. = TRUE, maximum.number = 20), "mi"),
    r_squared = if (is.null(one$group)) as.list(lavInspect(fit, "r2"))
  ))
}
answers <- list(cases = lapply(cases, answer), tables = lapply(of_lavaan, as.list))
jsonlite::write_json(answers, "tests/reference/regressions.json",
                     auto_unbox = TRUE, digits = I(8), null = "null")
