"""The methods and operators of `Tensor`: PyPTO's own in `own.py`, joined with torch's spellings in `table.py`."""
