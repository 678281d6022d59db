"""`raise` and `assert` on run-time values are checks, and a kernel's handlers hide no refusal."""

import contextlib
import linecache
import sys

import pytest
import torch

import pypto
from pypto.error import FeError, PyptoError, PyptoRtError
from tests.frontend.plain import assert_agrees, assert_refused, cases, compiled, loop
from tests.language.support import FP32, Rows, blank, ints, kernel, launch, ramp, run, same


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


def fail(message):
    raise KeyError(message)


def positive(n):
    if n < 0:
        raise ValueError("negative")
    return n


def swallowing(function, *arguments):
    try:
        return function(*arguments)
    except Exception:
        return 0


@contextlib.contextmanager
def quietly():
    try:  # noqa: SIM105
        yield
    except Exception:
        pass


class Right:
    def asserts(x):
        assert x[0] != 1 and x[0] * 0.5 > -1, "bad"
        return x[0]

    def raises_in_a_helper(x):
        total = 0
        for i in loop(x):
            total += positive(x[i])
        return total

    def raises_in_an_expression(x):
        return (x[0] if x[0] != 3 else fail("three")) + (x[0] > -2 or fail("low"))

    def raises_in_the_last_arm(x):
        if x[0] == 3:
            size, word = 1, "a"
        elif x[0] == 0:
            size, word = 2, "a"
        else:
            size, word = None, "other"
            raise NotImplementedError(word)
        return size + len(word)

    def goes_on_as_plain_python_after_the_first_arm(x):
        parts, word = [], "a"
        if x[0] < 0:
            word = "other"
            raise OverflowError(word)
        parts.append(x[0])
        return sum(parts) + len(word)

    def raises_in_both_arms_of_an_inner_branch(x):
        if x[0] < 1:
            if x[0] < 0:
                raise ValueError
            raise IndexError
        return 1

    def raises_in_a_loop_that_may_not_run(x):
        total = 5
        for _ in loop(x):
            total = "gone"
            raise ValueError("there should be none")
        return total

    def raises_if_nothing_is_found(x):
        for i in loop(x):
            if x[i] > 2:
                break
        else:
            raise LookupError("none")
        return i

    def raises_in_a_while(x):
        n, steps = x[0], 0
        while n != 0:
            n, steps = n - 1, steps + 1
            assert steps < 3
        return steps

    def asserts_that_it_was_set(x):
        previous, total = None, 0
        for i in loop(x):
            if i > 0:
                assert previous is not None
                total += previous
            previous = x[i]
        return total

    def checks(x):
        pypto.check(x[0] != 3, "three")
        torch._check(x[0] != 0, lambda: "zero")
        torch._assert(x[0] != 1, "one")
        return x[0]

    def catches_its_own_inside_the_arm(x):
        result = 1
        if x[0] > 0:
            try:
                result = {}["missing"]
            except KeyError:
                result = swallowing(fail, "mine") + 2
        return result

    def catches_a_mistake_in_an_operations_arguments(x):
        return swallowing(lambda: pypto.exp(1, 2, 3, 4)) + swallowing(lambda: pypto.set_pass_options(no_such=1)) + 1

    def asks_what_a_number_can_do(x):
        return swallowing(len, x[0]) + swallowing(lambda: x[0].no_such_name) + swallowing(int, "text") + 1

    def asserts_of_several(x):
        assert all(each >= 0 for each in (x[0], x[0] + 1)) and not any([x[0] == 1, False])
        return any(x[0] == k for k in (3, 4)) + 2 * all([x[0], True]) + 4 * any(k for k in ([], None))

    def compares_sequences(x):
        assert (x[0], 1) != (0, 1)
        return ([x[0], "a"] == [3, "a"]) + 2 * ([x[0]] == (3,)) + 4 * ([[x[0]]] == [[1]]) + 8 * ([x[0]] == [3, 4])


@cases(Right)
def test_right(body):
    assert_agrees(body)


def test_a_message_shows_values_and_lines(backend):
    class TooLongError(ValueError):
        pass

    def check_length(i, length):
        if length > 4:
            message = "row " + f"{i} has {length * 2} bytes"
            raise TooLongError(message)

    @kernel
    def k(lengths: Rows, x):
        assert (x >= 0).all(), "negative"
        for i in pypto.loop(lengths.shape[0]):
            check_length(i, lengths[i])
        x[:] = x * 2.0

    same(run(k, ints(1, 4), ramp(2)), [2, 4])
    with pytest.raises(AssertionError, match="negative"):
        k(ints(1), -ramp(2))
    with pytest.raises(PyptoRtError, match="TooLongError: row 2 has 14 bytes") as caught:
        k(ints(1, 4, 7), ramp(2))
    assert isinstance(caught.value, ValueError)
    assert str(caught.value).splitlines()[2::2] == [
        "    check_length(i, lengths[i])",
        "    raise TooLongError(message)",
    ]


def test_other_ways_to_format_a_message():
    def body(x):
        assert x[0] > 0, "%s is %d, " % ("it", x[0]) + "not {n:>2}".format(n=x[0] + 9) + " or " + str(x[0] * 2)  # noqa: UP031, UP032
        return 1

    with pytest.raises(AssertionError, match="it is -3, not 6 or -6"):
        compiled(body)([-3])


def test_an_arm_that_raises_leaves_no_tensor_of_another_shape(backend):
    @kernel
    def k(n, x, out):
        kept = x + 0.0
        if n[0] == 0:
            value = x * 2.0
        else:
            value, kept[:] = pypto.zeros(3), pypto.zeros(5)
            raise ValueError(n[0])
        out[:] = value + kept

    same(run(k, ints(0), ramp(2), blank(2)), [3, 6])
    with pytest.raises(ValueError, match="ValueError: 8"):
        k(ints(8), ramp(2), blank(2))


def test_what_is_sure_to_raise_does_so_while_compiling():
    @kernel
    def k(x):
        for _ in pypto.loop(4):
            assert x.dim == 2, "a matrix"

    with pytest.raises(FeError, match="a matrix"):
        k(ramp(2))


def test_a_long_chain_of_arms(monkeypatch):
    arms = "".join(f"    elif x[0] == {n}:\n        return {n * 2}\n" for n in range(1, 30))
    text = f"def body(x):\n    if x[0] == 0:\n        return 0\n{arms}    raise KeyError(x[0])\n"
    monkeypatch.setitem(linecache.cache, "<chain>", (len(text), None, text.splitlines(True), "<chain>"))
    exec(compile(text, "<chain>", "exec"), names := {})
    call = compiled(names["body"])
    assert call([27]) == 54
    with pytest.raises(KeyError, match="31"):
        call([31])


def handles_a_raise(x):
    try:
        return positive(x[0])
    except ValueError:
        return 0


def suppresses_a_lookup(x):
    with contextlib.suppress(LookupError):
        return {3: 3}[x[0]]
    return 0


def handles_an_index(x):
    try:
        return x[x[0] - 3]
    except IndexError:
        return 0


def handles_an_unbound_name(x):
    if x[0] > 0:
        size = 3
    try:
        return size
    except NameError:
        return 0


@pytest.mark.parametrize("body", [handles_a_raise, suppresses_a_lookup, handles_an_index, handles_an_unbound_name])
def test_a_handler_that_python_would_run_is_not_skipped_in_silence(body):
    call = compiled(body)
    assert call([3]) == 3
    with pytest.raises(PyptoRtError, match="handler in a kernel cannot catch"):
        call([-1])


class Guess:
    def __new__(cls, n):
        try:
            return 1 if n > 0 else -1
        except ValueError:
            return 0


class Lenient(torch.nn.Module):
    def forward(self, n):
        with contextlib.suppress(Exception):
            return [5, 6, 7][n]
        return 0


@pytest.mark.parametrize("body", [lambda x: Guess(x[0]), lambda x: Lenient()(x[0])])
def test_code_that_is_not_rewritten_swallows_no_refusal(body):
    with pytest.raises(FeError, match="known only at run time"):
        compiled(body)([1, 2])


def test_shapes_of_run_time_size_are_compared():
    @kernel
    def k(x: Rows, out: Rows):
        assert x.shape == out.shape

    k(blank(2, 4), blank(2, 4))
    with pytest.raises(AssertionError):
        k(blank(2, 4), blank(3, 4))


def test_an_exit_that_is_not_reached():
    call = compiled(lambda x: 1 if x[0] > 0 else sys.exit("negative"))
    assert call([1]) == 1
    with pytest.raises(PyptoRtError, match="SystemExit: negative"):
        call([-1])


class Swallowed:
    def of_a_library(x):
        try:
            return torch.Size([x[0]]).numel()  # <-
        except RuntimeError:
            return 0

    def of_a_method_of_int(x):
        return swallowing(lambda: x[0].bit_length())  # <-

    def by_a_bare_handler(x):
        try:
            return [5, 6, 7][x[0]]  # <-
        except:  # noqa: E722
            return 0

    def by_the_class_that_python_raises(x):
        try:
            return [1, 2].index(x[0])  # <-
        except ValueError:
            return -1

    def by_our_own_class(x):
        try:
            return x[x > 0][0]  # <-
        except PyptoError:
            return 0

    def by_a_helper(x):
        return swallowing(lambda: len(range(x[0])))  # <-

    def by_finally(x):
        try:
            x[0:2].numpy()  # <-
        finally:
            return 0  # noqa: B012

    def by_suppress(x):
        with contextlib.suppress(Exception):
            return x[0] @ 2  # <-
        return 0

    def by_a_manager(x):
        with quietly():
            return len(range(x[0]))  # <-
        return 0

    def by_trying_again(x):
        while True:
            try:
                return len(range(x[0]))  # <-
            except Exception:
                continue

    def from_inside_an_arm(x):
        try:
            if x[0] > 0:
                return {}["missing"]  # <-
        except KeyError:
            pass
        return 0

    def of_a_key_that_may_be_missing(x):
        table = {}
        if x[0] > 0:
            table["key"] = 1
        return swallowing(lambda: table["key"])  # <-

    def of_stale_state(x):
        parts = []
        for _ in loop(x):
            parts.append(1)
        return swallowing(lambda: len(parts))  # <-


@cases(Swallowed)
def test_a_refusal_is_not_swallowed(body):
    assert_refused(body, None)


def test_a_kernel_may_be_compiled_while_the_host_handles_a_refusal():
    def body(x):
        try:
            return 1
        finally:
            pass

    try:
        compiled(Swallowed.by_a_helper)([1])
    except FeError:
        assert compiled(body)([1]) == 1


def test_a_builder_may_catch_an_operators_error_and_may_check():
    x, n = pypto.tensor([2], FP32), pypto.tensor([1], pypto.DT_INT32)
    with pypto.function("catches", n, x):
        with pytest.raises(PyptoError):
            x + pypto.zeros(3)
        pypto.check(n[0] > 0, "no rows")
        x[:] = x * 2.0
    same(launch(ints(1), ramp(2)), [2, 4])
    with pytest.raises(ValueError, match="no rows"):
        launch(ints(0), ramp(2))
