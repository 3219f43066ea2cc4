import pytest

from seqbatch._frameworks.datasets import stored_rows


@pytest.mark.slow
def test_the_installed_version_tells_where_its_samples_are_stored():
    import datasets

    dataset = datasets.Dataset.from_dict({"id": [0, 1, 2]})
    assert stored_rows(dataset).tolist() == [0, 1, 2]
    assert stored_rows(dataset.select([2, 0])).tolist() == [2, 0]
