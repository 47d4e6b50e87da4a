"""Results for people and for CI: tables, the bug report, JUnit XML and plots."""
