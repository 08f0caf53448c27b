"""Batch norms, from export to the converted model.

    PTQ   fold_norms         norm(conv(x, w, b))            becomes   conv(x, w', b')
    QAT   fuse_norms         norm(conv(x, w, b))            becomes   norm(conv(x, w * s) / s + b)
          set_norm_modes       norm(h, training=True)         becomes   norm(h, training=False)
          fold_fused_norms   norm(conv(x, w * s) / s + b)   becomes   conv(x, w', b')

`s` is the norm's gain over its running deviation. Each phase finds the `Pair`s of a layer and a
norm, leaves those that it cannot take with a reason, and edits the rest in place. Wherever stock is
right the result is stock's, down to the names, but every norm keeps its own eps and momentum.
`set_dropout_modes` does for dropouts what `set_norm_modes` does for norms.
"""

from .fold_qat import fold_fused_norms  # noqa: F401
from .folding import fold_norms  # noqa: F401
from .fuse_qat import fuse_norms  # noqa: F401
from .joined import write_out_joined_norms  # noqa: F401
from .modes import set_dropout_modes, set_norm_modes  # noqa: F401
