package text

import (
	"strings"
	"unicode"
)

// Quotes holds the marks that shells, env files and word processors leave
// around a value.
const Quotes = "\"'“”‘’"

// Fields splits a list, and drops quotes and brackets around it or its entries.
func Fields(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool {
		return unicode.IsSpace(r) || strings.ContainsRune(",;[]\ufeff"+Quotes, r)
	})
}
