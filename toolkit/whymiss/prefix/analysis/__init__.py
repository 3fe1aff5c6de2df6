"""Analyses a replay or a generation: tables, findings, block trees and the saved form."""
