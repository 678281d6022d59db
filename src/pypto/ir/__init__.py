"""The intermediate representation: types, scalar expressions, nodes, printer and verifier."""
