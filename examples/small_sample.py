"""With 60 children, maximum likelihood puts a uniqueness on the floor. The prior lifts it off."""

import fa_pymc as fa

data = fa.datasets.holzinger_swineford().head(60)
print("On the floor under ML: ", fa.fit(data, 3).heywood)
print("On the floor under MAP:", fa.fit(data, 3, priors=fa.Priors()).heywood, end="\n\n")
print(fa.compare_methods(data, 3, progressbar=False))
