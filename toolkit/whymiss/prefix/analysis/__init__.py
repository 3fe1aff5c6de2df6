"""The analyses behind `replay` and `generate`: tables, findings, trees and how they are saved."""
