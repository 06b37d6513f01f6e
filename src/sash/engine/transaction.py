"""Notices when Ctrl-C has interrupted a change to the ownership of pages."""


class Transaction:
    """Wraps each change to which request holds which pages. They do not nest.

    Python cannot make such a change atomic. So one that does not reach its end leaves `cut_short`
    set, and the engine then trusts none of its caches.
    """

    cut_short = False

    def __enter__(self) -> None:
        self.cut_short = True

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.cut_short = error_type is not None
