# Times Wu and Estabrook's steps for bfi by gender in lavaan, and prints JSON.
# Rscript invariance.R FILE MODEL [usual]. Writing the syntax with semTools is not timed. Unless
# "usual" is given, lavaan computes no errors, checks nothing, and takes equalities as simple.
suppressMessages(library(semTools))
arguments <- commandArgs(TRUE)
rows <- read.csv(arguments[1])
common <- list(data = rows, ordered = names(rows)[1:25], group = "gender", missing = "pairwise")
quick <- list(se = "none", ceq.simple = TRUE, check.start = FALSE, check.post = FALSE,
              check.gradient = FALSE, check.vcov = FALSE)
kinds <- c("thresholds", "loadings", "intercepts", "residuals")
cpu <- function(expression) sum(system.time(suppressWarnings(expression))[1:2])
seconds <- 0
fits <- list()
for (n in 0:4) {
  options <- c(common, parameterization = if (n == 4) "theta" else "delta")
  syntax <- suppressWarnings(do.call(measEq.syntax, c(options, list(
    configural.model = arguments[2], ID.fac = "std.lv", ID.cat = "Wu.Estabrook.2016",
    group.equal = c("", kinds[seq_len(n)])))))
  options <- c(options, model = as.character(syntax), if (is.na(arguments[3])) quick)
  seconds <- seconds + cpu(fits[[n + 1]] <- do.call("cfa", options))
}
seconds <- seconds + cpu(differences <- sapply(1:4, function(n) lavTestLRT(fits[[n]], fits[[n + 1]])[2, "Chisq diff"]))
cat(jsonlite::toJSON(list(seconds = seconds, differences = differences,
                          chi_square = sapply(fits, fitMeasures, "chisq.scaled")), auto_unbox = TRUE, digits = 6))
