"""How many factors do Holzinger and Swineford's nine tests have? Writes its figure here."""

import matplotlib.pyplot as plt

import fa_pymc as fa

data = fa.datasets.holzinger_swineford()
table = fa.compare(data, n_factors=[1, 2, 3, 4], progressbar=False)
parallel = fa.parallel_analysis(data)
print(table.round(2).to_string(), parallel, sep="\n\n")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
fa.plots.comparison(table, ax=left)
fa.plots.scree(parallel, ax=right)
figure.savefig("choosing_k.png")

k = table.index[table["recommended"]][0]
print(fa.predictive_checks(fa.sample(data, k, progressbar=False)))
