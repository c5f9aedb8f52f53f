"""The kernels of linear attention. `xkern/linear/portable.py` has their formulas.

Here beta belongs to the key that writes, and not to U. So P, A and K_out have it in each key's column, and dV is the
gradient of what T multiplies:

    U = T (V - K_in S), with T the inverse of I + A;    O = Q_in S + P U;    S = whole * S + K_out^T U

The kernels cut a sequence into chunks. `prepare.py` does all that no state changes, for every chunk at once: for the
delta rule that is the inverse of a triangular matrix. `scan.py` walks over the chunks with the state in registers,
forward or backward, and `gradients.py` again takes all chunks at once. `fold.py` carries the state from one piece of a
sequence to the next, where ranks or segments walk them at the same time. A document's start is a decay of zero. No
exponent is ever positive, so any decay is safe.
"""
