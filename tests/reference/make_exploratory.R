# Writes exploratory.json: bifactor rotations, and criteria for the number of factors.
# Run from the project's root:
#   Rscript tests/reference/make_exploratory.R
suppressMessages({library(lavaan); library(GPArotation)})
set.seed(1); options(mc.cores = 1)
hs <- HolzingerSwineford1939[, paste0("x", 1:9)]
bfi <- psych::bfi[, 1:25]
bare <- function(m) matrix(as.numeric(m), nrow(m))

# Orthogonal only: lavaan's oblique bi-quartimin converges too slowly to serve as a reference.
from_lavaan <- function(name) {
  options <- list(name, orthogonal = TRUE, gpa_tol = 1e-6, max_iter = 1000, rstarts = 8)
  bare(lavInspect(efa(hs, nfactors = 3, rotation = options, se = "none", output = "lavaan"), "est")$lambda)
}

A <- bare(factanal(covmat = Harman74.cor, factors = 4, rotation = "none", control = list(opt = list(factr = 1)))$loadings)
from_gpa <- function(method, ...) {
  run <- suppressWarnings(method(A, randomStarts = 20, eps = 1e-6, maxit = 500, ...))
  list(loadings = bare(run$loadings))
}

criteria <- function(R, n) {
  invisible(capture.output(found <- psych::fa.parallel(R, n.obs = n, fm = "pa", SMC = TRUE, n.iter = 20, plot = FALSE)))
  list(factor_eigenvalues = found$fa.values, n_components = found$ncomp, n_factors = found$nfact,
       map = psych::vss(R, n = 7, n.obs = n, fm = "pc", rotate = "none", plot = FALSE)$map)
}

jsonlite::write_json(list(
  lavaan = sapply(c("bigeomin", "biquartimin"), simplify = FALSE, from_lavaan),
  gpa = list(bigeomin = list(oblique = from_gpa(bigeominQ, delta = 0.001), orthogonal = from_gpa(bigeominT, delta = 0.001)),
             biquartimin = list(oblique = from_gpa(bifactorQ), orthogonal = from_gpa(bifactorT))),
  criteria = list(hs = criteria(cor(hs), 301), harman = criteria(Harman74.cor$cov, 145),
                  bfi = criteria(cor(bfi, use = "pairwise"), 2800),
                  polychoric = criteria(bare(lavCor(na.omit(bfi[1:500, 1:10]), ordered = TRUE)), nrow(na.omit(bfi[1:500, 1:10]))))
), "tests/reference/exploratory.json", digits = 8, auto_unbox = TRUE)
