from padding_checks import PaddingChecks


class TestPadding(PaddingChecks):
    pass
