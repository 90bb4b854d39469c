import pytest


@pytest.fixture(autouse=True, scope="session")
def empty_disk_cache(tmp_path_factory):
    """The tests compile for real, and leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PULLBACK_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
