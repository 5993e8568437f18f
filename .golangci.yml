version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - gochecknoinits
    - gocritic
    - lll
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    lll:
      line-length: 160
      tab-width: 4
  exclusions:
    rules:
      - linters: [lll] # A test's sample of a file or a script stays as it would be written.
        path: _test\.go$
        source: "`"
formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - safe-ipam
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
