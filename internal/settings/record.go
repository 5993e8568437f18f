package settings

// A Record is all that is kept of the settings: the values from each source, and what the operator's
// files held when they were last good.
//
// The driver owns the record that is in force, and every change is a request to the driver. Any other
// record is a copy for the times when the driver is away. The methods return a changed copy.
type Record struct {
	Stored Stored
	Files  Files
}

// RecordOf makes up a record for someone who knows only the values in force, and not their sources.
func RecordOf(inForce Raw, files Files) Record {
	return Record{Stored{File: files.Settings, Set: inForce}, files}
}

// InForce returns the value of each setting.
func (r Record) InForce() Raw {
	return r.Stored.InForce()
}

// Parsed returns the settings in force, with the ranges of the files.
func (r Record) Parsed() Settings {
	return r.Stored.Parsed().With(r.Files)
}

// Equal reports whether the two hold the same.
func (r Record) Equal(other Record) bool {
	return r.Stored.Equal(other.Stored) && r.Files.Digest == other.Files.Digest
}

// StartedWith notes the values that the driver or the agent is started with.
func (r Record) StartedWith(values Raw) Record {
	return Record{r.Stored.StartedWith(values), r.Files}
}

// WithFiles notes a new reading of the files.
func (r Record) WithFiles(files Files) Record {
	return Record{r.Stored.Filed(files.Settings), files}
}

// Edited makes all of the edits of a set command, or fails.
func (r Record) Edited(edits []Edit) (Record, error) {
	stored, err := r.Stored.Edited(edits)
	return Record{stored, r.Files.Without(edits)}, err
}
