// Package safeipam holds the files that are shipped on their own, and that the install command needs too.
package safeipam

import _ "embed"

// DriverConfig is the config.json of the managed driver.
//
//go:embed config.json
var DriverConfig []byte

// AgentUnit is the systemd unit of the agent.
//
//go:embed packaging/safe-ipam-agent.service
var AgentUnit []byte
