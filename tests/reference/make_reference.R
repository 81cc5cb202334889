# Writes r.json, the answers that the tests compare with. Run from the project's root:
#   Rscript tests/reference/make_reference.R
# It needs psych, GPArotation, jsonlite and a recent lavaan (0.6-14's standardised errors are off).
suppressMessages({library(lavaan); library(GPArotation)})
set.seed(1)
hs <- HolzingerSwineford1939[, paste0("x", 1:9)]
bfi <- psych::bfi[, 1:25]
bare <- function(m) matrix(as.numeric(m), nrow(m))
tight <- list(opt = list(factr = 1, maxit = 1000))

# The lowest discrepancy that factanal reaches from 200 starts, at its own floor of 0.005.
optima <- function(S, n, ks) list(matrix = bare(S), n_obs = n, n_factors = I(ks), discrepancy = I(sapply(ks, function(k)
  min(replicate(200, tryCatch(
    factanal(covmat = S, factors = k, start = matrix(exp(runif(nrow(S), log(0.005), 0))), control = tight)$criteria[[1]],
    error = function(e) Inf))))))

best_of <- function(method, A, ...) {
  runs <- lapply(1:60, function(i) suppressWarnings(method(A, Tmat = Random.Start(ncol(A)), eps = 1e-7, maxit = 5000, ...)))
  run <- runs[[which.min(sapply(runs, function(r) tail(r$Table[, 2], 1)))]]
  list(loadings = bare(run$loadings), phi = if (is.null(run$Phi)) diag(ncol(A)) else bare(run$Phi))
}

rotations <- function(rows, k) {
  A <- bare(factanal(rows, k, rotation = "none", control = tight)$loadings)
  p <- nrow(A); pro <- promax(A)
  list(varimax = list(loadings = bare(varimax(A, eps = 1e-14)$loadings), phi = diag(k)),
       promax = list(loadings = bare(pro$loadings), phi = solve(crossprod(pro$rotmat))),
       quartimax = best_of(quartimax, A), equamax = best_of(cfT, A, kappa = k / (2 * p)),
       parsimax = best_of(cfT, A, kappa = (k - 1) / (p + k - 2)), crawford_ferguson = best_of(cfQ, A, kappa = 0.2),
       oblimin = best_of(oblimin, A), oblimin_gamma = best_of(oblimin, A, gam = -0.5),
       geomin = best_of(geominQ, A, delta = 0.001), geomin_kaiser = best_of(geominQ, A, delta = 0.01, normalize = TRUE))
}

# The delta method differentiates the rotation numerically, so that must be converged tightly.
errors <- function(rows, k, rotation, se, ...) {
  fit <- efa(rows, nfactors = k, rotation = rotation, rotation.se = se, output = "lavaan",
             rotation.args = list(gpa.tol = 1e-7, max.iter = 2000), ...)
  raw <- lavInspect(fit, "se"); std <- standardizedSolution(fit)
  list(loadings = bare(lavInspect(fit, "est")$lambda), loadings_se = bare(raw$lambda), phi_se = bare(raw$psi),
       uniquenesses_se = unname(diag(raw$theta)), std_loadings_se = matrix(std$se[std$op == "=~"], ncol = k),
       std_uniquenesses_se = std$se[std$op == "~~" & std$lhs %in% names(rows)],
       fit = as.list(fitMeasures(fit, c("logl", "chisq", "df", "pvalue", "rmsea", "rmsea.ci.lower", "rmsea.ci.upper",
                                        "cfi", "tli", "srmr", "aic", "bic"))))
}

bifactor <- cfa("g =~ x1 + x2 + x3 + x4 + x5 + x6 + x7 + x8 + x9
                 verbal =~ x4 + x5 + x6
                 speed =~ x7 + x8 + x9", hs, orthogonal = TRUE, std.lv = TRUE)
scores <- function(type) bare(head(factanal(hs, 3, scores = type, control = c(tight, list(rotate = list(eps = 1e-14))))$scores))

jsonlite::write_json(digits = 10, auto_unbox = TRUE, path = "tests/reference/r.json", list(
  versions = sapply(c("base", "lavaan", "psych", "GPArotation"), function(p) as.character(packageVersion(p)), simplify = FALSE),
  sources = "R's datasets (Harman23.cor, Harman74.cor, ability.cov, longley, mtcars, swiss) and psych (Thurstone, Bechtoldt.1, Harman.Burt); their help pages cite the original studies.",
  optima = list(harman23 = optima(Harman23.cor$cov, 305, 1:4), harman74 = optima(Harman74.cor$cov, 145, 4:7),
                ability = optima(ability.cov$cov, 112, 1:2), longley = optima(cov(longley), 16, 1:3),
                mtcars = optima(cov(mtcars), 32, 2:6), swiss = optima(cov(swiss), 47, 1:2),
                thurstone = optima(psych::Thurstone, 213, 3:5), bechtoldt = optima(psych::Bechtoldt.1, 212, c(2, 5, 6, 7))),
  indefinite = bare(psych::Harman.Burt),
  rotations = list(hs = rotations(hs, 3), bfi = rotations(na.omit(bfi), 5)),
  errors = list(hs_varimax = errors(hs, 3, "varimax", "bordered"), hs_oblimin = errors(hs, 3, "oblimin", "delta"),
                bfi_oblimin = errors(na.omit(bfi), 5, "oblimin", "delta"),
                fiml_varimax = errors(bfi, 5, "varimax", "bordered", missing = "ml")),
  bifactor = list(log_likelihood = fitMeasures(bifactor, "logl")[[1]], df = fitMeasures(bifactor, "df")[[1]],
                  loadings = bare(lavInspect(bifactor, "est")$lambda), loadings_se = bare(lavInspect(bifactor, "se")$lambda)),
  adequacy = list(kmo = psych::KMO(hs)$MSA, sphericity = psych::cortest.bartlett(cor(hs), nrow(hs))$chisq),
  scores = list(regression = scores("regression"), bartlett = scores("Bartlett"))))
