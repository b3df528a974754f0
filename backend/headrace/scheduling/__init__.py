"""Decides what each step computes and which KV blocks it uses. No tensors here."""
