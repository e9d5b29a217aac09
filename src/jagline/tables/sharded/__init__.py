"""Split tables, whose rows are shared among workers or servers."""
