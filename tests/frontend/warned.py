import contextlib
import inspect
import warnings

from pypto.error import PyptoWarning


@contextlib.contextmanager
def warned_at_marks(function, match=""):
    """Each line of `function` that ends in `# <-` draws one warning, and no other line draws any."""
    lines, first = inspect.getsourcelines(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    marks = [(PyptoWarning, first + number) for number, line in enumerate(lines) if line.rstrip().endswith("# <-")]
    assert sorted((each.category, each.lineno) for each in caught) == marks, [str(each.message) for each in caught]
    assert all(match in str(each.message) for each in caught)
