from tests.report.conftest import facts, run, saved, schools, three  # noqa: F401
