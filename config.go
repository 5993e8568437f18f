// Package safeipam holds the driver's config.json, for the install command.
package safeipam

import _ "embed"

// DriverConfig is the config.json of the managed driver.
//
//go:embed config.json
var DriverConfig []byte
