"""What records IR: tensors, scalars, loops, option scopes and the operations."""

from pypto.language.methods.table import install

install()
