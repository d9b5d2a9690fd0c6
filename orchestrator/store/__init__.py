"""The record of truth: the store's folders, journals and ledger."""
