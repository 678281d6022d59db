"""Lets generated programs take remainders of negative scalars, which a kernel's own `%` refuses."""

import ast

from pypto import SymbolicScalar


def truncated_remainder(a, b):
    if not isinstance(a, SymbolicScalar) or not isinstance(b, int):
        return a % b
    return SymbolicScalar.of(a.expr % b, a.is_concrete())


class _Remainders(ast.NodeTransformer):
    def visit_BinOp(self, node):
        self.generic_visit(node)
        if not isinstance(node.op, ast.Mod):
            return node
        return ast.Call(ast.Name("truncated_remainder", ast.Load()), [node.left, node.right], [])


def truncating(source):
    return ast.unparse(_Remainders().visit(ast.parse(source))) + "\n"
