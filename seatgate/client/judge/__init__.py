"""`judge`: records and one rubric in, a table out, and no answer paid for twice.

`job` tells the steps in order. The other files each hold one part of it.
"""
