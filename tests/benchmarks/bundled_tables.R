# Writes every data frame and matrix of three packages as CSV, into the folder given.
folder <- commandArgs(TRUE)[1]
for (package in c("datasets", "psych", "lavaan")) {
  items <- data(package = package)$results[, "Item"]
  for (item in items) {
    name <- sub(" .*", "", item)
    file <- if (grepl("(", item, fixed = TRUE)) sub(".*\\((.*)\\)", "\\1", item) else name
    data(list = file, package = package)
    table <- get(name)
    if (!is.data.frame(table) && !(is.matrix(table) && !is.table(table))) next
    write.csv(as.data.frame(table), file.path(folder, paste0(package, ".", name, ".csv")), row.names = FALSE)
  }
}
