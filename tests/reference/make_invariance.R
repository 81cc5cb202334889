# Writes invariance.json: semTools' steps of invariance. Run from the repository's root.
# Any columns serve as "occasions" here, since only the numbers are compared.
suppressMessages(library(semTools))
tests <- read.csv("fa_pymc/data/tables/holzinger_swineford.csv")
bfi <- read.csv("fa_pymc/data/tables/bfi.csv")
bfi <- na.omit(bfi[1:900, c("N1", "N2", "N3", "N4", "N5", "A2", "A3", "A5", "E3", "E4", "E5", "gender")])
KINDS <- c(thresholds = "thresholds", metric = "loadings", scalar = "intercepts", strict = "residuals")
CUTS <- list("2" = 3, "3" = c(2, 4), "4" = c(2, 3, 4), "6" = 1:5)

# `categories` has each item's number of categories, and 0 leaves it continuous.
study <- function(text, data, categories = NULL, group = NULL, waves = NULL, partial = "", skip = NULL) {
  ordered <- names(categories)[categories > 0]
  for (name in ordered) {
    data[[name]] <- findInterval(data[[name]], CUTS[[as.character(categories[[name]])]] + 0.5)
  }
  kinds <- if (length(ordered)) KINDS else KINDS[-1]
  fits <- list()
  for (step in setdiff(c("configural", names(kinds)), skip)) {
    equal <- if (step == "configural") "" else unname(kinds[seq_len(match(step, names(kinds)))])
    options <- if (length(ordered)) list(ordered = ordered, parameterization = "theta") else list(estimator = "MLR")
    options <- c(options, list(data = data, group = group, meanstructure = TRUE))
    syntax <- do.call(measEq.syntax, c(options, list(
      configural.model = text, ID.fac = "std.lv", ID.cat = "Wu.Estabrook.2016",
      group.equal = if (is.null(group)) "" else equal, group.partial = partial,
      longFacNames = if (is.null(waves)) list() else list(f = waves), long.equal = equal
    )))
    fits[[step]] <- do.call(cfa, c(options, list(model = as.character(syntax))))
  }
  difference <- function(i) if (i == 1) NA else lavTestLRT(fits[[i - 1]], fits[[i]])[2, "Chisq diff"]
  means <- subset(parameterEstimates(fits$scalar), op == "~1" & lhs %in% lavNames(fits$scalar, "lv"))
  list(
    text = text, categories = as.list(categories), group = group, waves = waves,
    partial = I(setdiff(partial, "")), steps = names(fits),
    df = unname(sapply(fits, fitMeasures, "df")),
    chi_square_scaled = unname(sapply(fits, fitMeasures, "chisq.scaled")),
    chi_square_diff_scaled = sapply(seq_along(fits), difference),
    means = means$est, errors = means$se
  )
}

one <- "f =~ N1 + N2 + N3 + N4 + N5"
of_one <- function(...) setNames(c(...), paste0("N", 1:5))
twice <- "a =~ A2 + A3 + A5; b =~ E3 + E4 + E5"
of_twice <- setNames(rep(4, 6), c("A2", "A3", "A5", "E3", "E4", "E5"))
thrice <- "a =~ x1 + x2 + x3; b =~ x4 + x5 + x6; c =~ x7 + x8 + x9"
found <- list(
  waves = study(thrice, tests, waves = c("a", "b", "c")),
  waves_in_groups = study("a =~ x1 + x2 + x3; b =~ x4 + x5 + x6", tests, group = "school", waves = c("a", "b")),
  six_point = study(one, bfi, of_one(6, 6, 6, 6, 6), "gender"),
  three_point = study(one, bfi, of_one(3, 3, 3, 3, 3), "gender", skip = "thresholds"),
  binary = study(one, bfi, of_one(2, 2, 2, 2, 2), "gender", skip = c("thresholds", "metric")),
  mixed_lengths = study(one, bfi, of_one(2, 3, 4, 6, 4), "gender", skip = "metric"),
  with_continuous = study(one, bfi, of_one(4, 0, 3, 0, 4), "gender"),
  partial = study(one, bfi, of_one(6, 4, 4, 4, 4), "gender", partial = c("N1 | t2", "f =~ N3", "N5 ~ 1")),
  ordinal_waves = study(twice, bfi, of_twice, waves = c("a", "b"))
)
jsonlite::write_json(found, "tests/reference/invariance.json", auto_unbox = TRUE, digits = 6, null = "null", na = "null")
