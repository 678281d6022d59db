"""Rewrites a function so that it reports what it does with Python objects, to the functions of `hooks/`.

`f(config.sizes[0])` becomes `call(f, subscripted(attribute(config, "sizes"), False)[0])()`.
"""

from __future__ import annotations

import ast
import copy
from typing import Any

from pypto.tracing.rewrite.syntax import HOOKS, at, lambda_, load

# The fields whose value Python looks into. Anywhere else a value is only handed on, to a use that has its own hook.
_USES: dict[type[ast.AST], tuple[str, ...]] = {
    ast.BinOp: ("left", "right"),
    ast.UnaryOp: ("operand",),
    ast.For: ("iter",),
    ast.comprehension: ("iter",),
    ast.YieldFrom: ("value",),
    ast.Yield: ("value",),  # to a consumer that may be Python's own
    ast.GeneratorExp: ("elt",),
    ast.Slice: ("lower", "upper", "step"),
    ast.withitem: ("context_expr",),
    ast.Match: ("subject",),
}
_HOOKS: dict[type[ast.AST], str] = {  # for those fields, if it is not `used`
    ast.BinOp: "operand",
    **dict.fromkeys([ast.For, ast.comprehension], "iterated"),
    **dict.fromkeys([ast.Yield, ast.GeneratorExp], "yielded"),
}
_MAY_BE_OLDER = (ast.Name, ast.Call, ast.Subscript, ast.IfExp, ast.BoolOp, ast.NamedExpr, ast.List, ast.Tuple)


def _hook(name: str, first: ast.expr, *rest: ast.expr) -> ast.Call:
    hooks = ast.copy_location(load(HOOKS), first)
    function = ast.copy_location(ast.Attribute(hooks, name, ast.Load()), first)
    return ast.copy_location(ast.Call(function, [first, *rest], []), first)


def _used(value: Any, hook: str = "used") -> Any:
    return _hook(hook, value) if isinstance(value, _MAY_BE_OLDER) else value


def _looks_into(target: ast.expr, value: ast.expr) -> bool:
    """Whether an assignment takes its value apart."""
    if isinstance(target, ast.Tuple | ast.List):
        return not isinstance(value, ast.Tuple | ast.List) or not all(isinstance(x, ast.Name) for x in target.elts)
    return isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Slice)


def _names_in(target: ast.expr) -> Any:
    """Returns the name that an assignment binds, or a tuple for one that unpacks. Any other target gives ""."""
    if isinstance(target, ast.Tuple | ast.List):
        return tuple(map(_names_in, target.elts))
    return target.id if isinstance(target, ast.Name) else target.attr if isinstance(target, ast.Attribute) else ""


def _choices(node: ast.AST) -> list[str]:
    """Returns the field that decides how much of a node runs, unless that is the same every time."""
    match node:
        case ast.For() | ast.comprehension():
            is_fixed = _has_fixed_length(node.iter) and not getattr(node, "ifs", ())
            return [] if is_fixed else ["iter"]
        case ast.While():
            return [] if isinstance(node.test, ast.Constant) else ["test"]
    return ["subject"] if isinstance(node, ast.Match) else []


def _has_fixed_length(iterable: ast.expr) -> bool:
    match iterable:
        case ast.Call(func=ast.Name(id="range"), args=bounds):
            return not any(isinstance(part, ast.Name) for bound in bounds for part in ast.walk(bound))
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return not any(isinstance(item, ast.Starred) for item in items)
    return False


def _goes_by_kind(pattern: ast.AST) -> bool:
    """Whether a pattern tests a number's identity or class, which a run-time number does not share."""
    match pattern:
        case ast.MatchSingleton(value=bool()) | ast.MatchClass(cls=ast.Name(id="bool" | "float")):
            return True
    return False


def _name_of(node: ast.Attribute) -> ast.expr:
    """Returns an attribute's name. A private one goes in a lambda, where Python will mangle it."""
    if not node.attr.startswith("__") or node.attr.endswith("__"):
        return ast.Constant(node.attr)
    return lambda_(ast.Attribute(load("o"), node.attr, ast.Load()), "o")


class AccessRewriter(ast.NodeTransformer):
    def generic_visit(self, node: ast.AST) -> Any:
        choices = _choices(node)
        super().generic_visit(node)
        is_test = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
        hook = "tested" if is_test else _HOOKS.get(type(node), "used")
        for field in _USES.get(type(node), ()):
            setattr(node, field, _used(getattr(node, field), hook))
        match node:
            case ast.If() | ast.IfExp() | ast.While():
                node.test = _used(node.test, "tested")
            case ast.BoolOp():
                node.values[:-1] = [_used(value, "tested") for value in node.values[:-1]]
            case ast.comprehension():
                node.ifs = [_used(test, "tested") for test in node.ifs]
            case ast.Starred(ctx=ast.Load()) | ast.keyword(arg=None):
                node.value = _used(node.value, "spread")
            case ast.Assign() if any(_looks_into(target, node.value) for target in node.targets):
                node.value = _used(node.value)
            case ast.Dict():
                node.values = [x if key else _used(x, "spread") for key, x in zip(node.keys, node.values, strict=True)]
            case ast.Compare() if not all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
                node.left, *node.comparators = (_used(_used(x), "compared") for x in (node.left, *node.comparators))
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            names = _names_in(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            node.value = _hook("named", node.value, ast.Constant(names)) if names else node.value
        for field in choices:
            setattr(node, field, _hook("decided", getattr(node, field)))
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        """`in`, `is` and an equality of sequences may be answered at run time."""
        op, (right, *others) = node.ops[0], node.comparators
        if others or isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            return self.generic_visit(node)  # type: ignore[no-any-return]
        operands = self.visit(node.left), self.visit(right)
        if isinstance(op, ast.Eq | ast.NotEq):
            return ast.copy_location(_hook("equal", *operands, ast.Constant(isinstance(op, ast.NotEq))), node)
        name = "contains" if isinstance(op, ast.In | ast.NotIn) else "identical"
        test = ast.copy_location(_hook(name, *operands), node)
        return _hook("negate", test) if isinstance(op, ast.NotIn | ast.IsNot) else test

    def visit_Assert(self, node: ast.Assert) -> Any:
        """An `assert` becomes `if` and `raise`, which may depend on run-time values."""
        error = ast.Call(load("AssertionError"), [node.msg] if node.msg else [], [])
        statement = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Raise(error)], []) if __debug__ else ast.Pass()
        return self.visit(at(node, statement))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        """Each field of an f-string becomes its value, its conversion and its format."""
        self.generic_visit(node)
        parts = (
            ast.Tuple([x.value, ast.Constant(x.conversion), x.format_spec or ast.Constant("")], ast.Load())
            if isinstance(x, ast.FormattedValue)
            else x
            for x in node.values
        )
        return _hook("formatted", ast.copy_location(ast.List(list(parts), ast.Load()), node))

    def visit_Constant(self, node: ast.AST) -> ast.AST:
        return node

    # A pattern's names must stay names, and an annotation is never evaluated.
    visit_MatchValue = visit_MatchClass = visit_MatchMapping = visit_arg = visit_Constant

    def visit_Attribute(self, node: ast.Attribute, is_read_first: bool = False) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            return ast.copy_location(_hook("attribute", node.value, _name_of(node)), node)
        node.value = _hook("assigning", node.value, _name_of(node), ast.Constant(is_read_first))
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target = node.target
        if isinstance(target, ast.Attribute):
            self.visit_Attribute(target, is_read_first=True)
        elif isinstance(target, ast.Subscript):
            self.visit_Subscript(target, is_read_first=True)
        node.value = _used(self.visit(node.value))
        if not isinstance(target, ast.Name):
            return [node]
        report = _hook("updated", ast.copy_location(load(target.id), target))
        return [ast.copy_location(ast.Expr(report), node), node]

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        is_template = isinstance(node.left, ast.Constant) and isinstance(node.left.value, str)
        return _hook("interpolated", node.left, node.right) if is_template and isinstance(node.op, ast.Mod) else node

    def visit_Subscript(self, node: ast.Subscript, is_read_first: bool = False) -> ast.AST:
        self.generic_visit(node)
        node.value = _hook("subscripted", node.value, ast.Constant(is_read_first))
        if isinstance(node.slice, ast.Tuple) and any(isinstance(each, ast.Slice) for each in node.slice.elts):
            node.slice.elts = [_used(each) for each in node.slice.elts]
        else:
            node.slice = _used(node.slice)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and getattr(node.func.value, "id", "") == HOOKS:
            return node
        self.generic_visit(node)
        prepared = _hook("call", node.func, *node.args)
        prepared.keywords = node.keywords
        return ast.copy_location(ast.Call(ast.copy_location(prepared, node), [], []), node)

    def visit_Match(self, node: ast.Match) -> list[ast.AST]:
        """The dotted names in the patterns are also read ahead of the `match`, where they can be reported."""
        values = [x.value for case in node.cases for x in ast.walk(case.pattern) if isinstance(x, ast.MatchValue)]
        reads = [self.visit(copy.deepcopy(value)) for value in values if isinstance(value, ast.Attribute)]
        self.generic_visit(node)
        if any(_goes_by_kind(x) for case in node.cases for x in ast.walk(case.pattern)):
            node.subject = _hook("matched", node.subject)
        return [*(ast.copy_location(ast.Expr(read), node) for read in reads), node]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        module = ast.copy_location(ast.Constant("." * node.level + (node.module or "")), node)
        package = load("__package__") if node.level else ast.Constant(None)
        report = _hook("imported", module, package, *(ast.Constant(alias.name) for alias in node.names))
        return [node, ast.copy_location(ast.Expr(report), node)]
