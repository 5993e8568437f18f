package api

// A Deployment says how the driver or the agent is run. Each process settles its own once, from its command line.
type Deployment string

// The deployments. The agent's copy of the settings stores the text of the first two.
const (
	// HostProcess is a process that the operator starts, by hand or from a unit.
	HostProcess Deployment = "host-process"
	// ManagedPlugin is run by dockerd, in a container.
	ManagedPlugin Deployment = "managed"
	// Service is the agent as install sets it up under systemd. It keeps a managed driver in place.
	Service Deployment = "service"
	// Wrapped is the agent as wrap starts it, together with the driver and dockerd.
	Wrapped Deployment = "wrapped"
)

// SeesHostFiles reports whether the process reads daemon.json and the operator's files.
// A stand-in, which has no deployment, does not.
func (d Deployment) SeesHostFiles() bool {
	return d != ManagedPlugin && d != ""
}
