package api

// A Refusal is an error with a code, by which it is counted.
type Refusal struct {
	Code Code
	Err  error
}

func (r Refusal) Error() string { return r.Err.Error() }

func (r Refusal) Unwrap() error { return r.Err }

// RefusalCodes lists the codes that the driver refuses Docker's calls with.
func RefusalCodes() []Code {
	return []Code{
		GatewaySwallowed, RouteShadowed, ResolverShadowed, ExcludeShadowed, PeerShadowed, SubnetUnusable, SubnetTaken,
		NoBlock, NoAddress, AddressTaken, StateLost, BadSetting, BadState, BadRequest,
	}
}
