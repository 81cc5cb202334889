# Writes the bundled data sets. Run from the project's root: Rscript tests/reference/export_datasets.R
out <- function(x, name) write.csv(x, file.path("fa_pymc/data/tables", name), row.names = FALSE, na = "", quote = FALSE)
out(lavaan::HolzingerSwineford1939[, c("sex", "ageyr", "agemo", "school", paste0("x", 1:9))], "holzinger_swineford.csv")
out(psych::bfi, "bfi.csv")
out(datasets::Harman74.cor$cov, "harman74.csv")
