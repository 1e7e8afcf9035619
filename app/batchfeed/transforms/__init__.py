"""Preprocessing, augmentation and fitted statistics."""
