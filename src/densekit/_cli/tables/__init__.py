"""The commands on tables: files of named columns that hold numbers, text and dates."""
