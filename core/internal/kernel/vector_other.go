//go:build !js && !amd64

package kernel

func machineRoutines() routines { return routines{} }
