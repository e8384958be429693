"""`--dynamic-batch`: making a model that was exported at one batch size take any.

A value either has rows, one for each row of the batch, or is the same for all rows and keeps its
old shape. Shape and Size go on giving the old sizes, so arithmetic on shapes stays as it is, and
each node that applies a shape to a value with rows is mended.
"""
